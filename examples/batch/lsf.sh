#!/bin/bash
# usage: bsub < lsf.sh
#BSUB -J dpl
#BSUB -n 8
#BSUB -R "span[ptile=4]"
#BSUB -gpu "num=4"
#BSUB -W 04:00
#BSUB -o dpl.%J.out

exec dpl-run train.py
