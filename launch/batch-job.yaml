# A batch on two nodes of eight GPUs. docs/batch.md explains it.
#
#   kubectl create secret generic pdserve-batch --from-literal=RAY_AUTH_TOKEN="$(openssl rand -hex 32)"
#   kubectl apply -f launch/batch-job.yaml
#
# Add the store's credentials and HF_TOKEN to that secret. For another number of nodes, change
# `completions`, `parallelism` and NUM_INSTANCES together.
apiVersion: v1
kind: Service
metadata:
  name: pdserve-batch
spec:
  clusterIP: None  # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: pdserve-batch
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pdserve-batch
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12  # a pod that starts again rejoins, and a leader resumes from the chunks
  podFailurePolicy:
    rules:
      - action: FailJob  # bad input stays bad
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: pdserve-batch
      restartPolicy: Never
      containers:
        - name: pdserve
          image: pdserve:latest  # yours: pdserve with the extras sglang, nixl, ray and s3
          command: [pdserve, batch, cluster, --]
          args:
            - pdserve
            - batch
            - run
            - s3://my-bucket/requests.jsonl
            - --output=s3://my-bucket/results.jsonl
            - --model=Qwen/Qwen3-32B
            - --ray=auto
          env:  # Kubernetes sets JOB_COMPLETION_INDEX
            - {name: NUM_INSTANCES, value: "2"}
            - {name: MASTER_ADDR, value: pdserve-batch-0.pdserve-batch}
            - {name: MASTER_PORT, value: "6379"}
          envFrom:
            - secretRef: {name: pdserve-batch}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # the default 64 MB is too little for NCCL and for Ray
          emptyDir: {medium: Memory}
