apiVersion: 1
providers:
  - {name: kvhome, type: file, options: {path: /etc/grafana/dashboards}}
