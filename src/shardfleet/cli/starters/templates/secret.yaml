# Keep this file private. Each key becomes a variable in the pods, so add AWS_ACCESS_KEY_ID or HF_TOKEN here.
apiVersion: v1
kind: Secret
metadata:
  name: @@name@@
stringData:
  SHARDFLEET_SECRET: "@@secret@@"
