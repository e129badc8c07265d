# kubectl apply -k deploy/kubernetes, after the steps in docs/deployment.md
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [redis.yaml, learner.yaml, generator.yaml, reward.yaml, teacher.yaml]
images:
  - name: rollstream
    newName: registry.example.com/my-rollstream-job
    newTag: "1"
