#!/bin/bash
# usage: qsub pbs.sh
#PBS -N dpl
#PBS -l select=2:ncpus=32:mpiprocs=4:ngpus=4
#PBS -l walltime=04:00:00
#PBS -V

cd "$PBS_O_WORKDIR" || exit
exec dpl-run train.py
