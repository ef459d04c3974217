# One dpl-run in each of two pods, with no ssh and no operator. UNTESTED ON A CLUSTER.
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
#
# Put your image in place of TRAINING_IMAGE. Change `completions`, `parallelism` and --nnodes
# together. Pod 0 has the report: kubectl logs -l batch.kubernetes.io/job-completion-index=0

# Gives pod 0 the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: train
---
# The ranks' own ports check no secret, so only the job's pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      app: train
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 4  # a pod that takes a lost one's place joins at the next restart
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # more than --grace-period
      containers:
        - name: train
          image: TRAINING_IMAGE
          command:
            - dpl-run
            - --nnodes=2
            - --node-rank=$(NODE_INDEX)
            - --master-addr=train-0.train
            - --nproc-per-node=4
            - --start-timeout=900
            - --max-restarts=2
            - --grace-period=100
            - train.py
          env:
            - name: NODE_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: DPL_JOB_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - name: shm  # for NCCL and the loader's workers
              mountPath: /dev/shm
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
