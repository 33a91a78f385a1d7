# Three workers under Kubeflow's training operator, which sets TF_CONFIG. Untested on Kubernetes.
# The image needs the model, the [s3] extra, and `estimator-harness install-horovod`.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: flights
spec:
  runPolicy:
    backoffLimit: 12
  tfReplicaSpecs:
    # With no PS and no Evaluator. Worker 0 is rank 0.
    Worker:
      replicas: 3
      # When one pod dies, the others exit with an error. All of them start again, and resume.
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: tensorflow
              image: YOUR_IMAGE
              command:
                - estimator-harness
                - train
                - wide_deep
                - --run_dir=s3://YOUR_BUCKET/flights
                - --set=hyperparameters.global_batch_size=384
              envFrom:
                - secretRef:
                    name: s3-credentials
