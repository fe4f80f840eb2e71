apiVersion: v2
name: kvhome
description: A session-affinity gateway and shared KV-cache pool for LLM inference clusters
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
