{{- if .Values.valkey.enabled }}
{{- $valkey := list . "valkey" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvhome.metadata" $valkey | nindent 2 }}
spec:
  replicas: 1
  # Two at once would split the replicas between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvhome.selector" $valkey | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvhome.selector" $valkey | nindent 8 }}
      annotations: {{ toJson .Values.valkey.podAnnotations }}
    spec:
      {{- include "kvhome.podSpec" $valkey | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          {{- include "kvhome.confined" . | nindent 10 }}
          command: [valkey-server]
          args:
            - --requirepass
            - $(VALKEY_PASSWORD)
            - --save
            - ""
            - --maxmemory
            - {{ .Values.valkey.maxMemory }}
            # Sessions' homes expire, and so may be evicted. The pool's index may not.
            - --maxmemory-policy
            - volatile-lru
          env: {{- include "kvhome.secret" (list . "VALKEY_PASSWORD" "valkey-password" false) | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson .Values.valkey.resources }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvhome.metadata" $valkey | nindent 2 }}
spec:
  selector: {{- include "kvhome.selector" $valkey | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
