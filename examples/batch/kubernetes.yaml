# One dpl-run in each of two pods, with no ssh and no operator. For Kubernetes 1.33 or later.
# A real API server and Job controller accept it, but IT HAS NOT RUN ON A CLUSTER.
#
#   kubectl apply -f kubernetes.yaml
#
# Put your image in place of TRAINING_IMAGE, twice. Change `completions`, `parallelism` and --nnodes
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
# Gloo, NCCL and torch's store check no secret, so only the job's pods may reach them.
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
# Empty until the first pod draws the job's secret. The pods may read and fill this one alone.
apiVersion: v1
kind: Secret
metadata:
  name: train
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: train
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: train
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [train]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: train
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: train
subjects:
  - kind: ServiceAccount
    name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A fault that outlasts --max-restarts ends every pod, so each index has a budget of its own.
  backoffLimitPerIndex: 4
  maxFailedIndexes: 0
  # An eviction costs nothing of that. It stops the other pods too, which then exit with 143.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore
        onExitCodes:
          containerName: train
          operator: In
          values: [143]
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      serviceAccountName: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # more than --grace-period
      initContainers:
        - name: secret
          image: TRAINING_IMAGE
          command:
            - python
            - -c
            - |
              import json, os, pathlib, secrets, ssl, urllib.error, urllib.request
              account = pathlib.Path("/var/run/secrets/kubernetes.io/serviceaccount")
              host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
              host = f"[{host}]" if ":" in host else host
              namespace, token = ((account / name).read_text() for name in ("namespace", "token"))
              url = f"https://{host}:{port}/api/v1/namespaces/{namespace}/secrets/train"
              headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
              tls = ssl.create_default_context(cafile=account / "ca.crt")

              def call(method, body=None):
                  request = urllib.request.Request(url, body, headers, method=method)
                  return json.load(urllib.request.urlopen(request, timeout=60, context=tls))

              secret = call("GET")
              if not secret.get("data"):
                  secret["stringData"] = {"secret": secrets.token_hex(32)}
                  try:
                      call("PUT", json.dumps(secret).encode())
                  except urllib.error.HTTPError as error:
                      if error.code != 409:  # another pod was quicker
                          raise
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
