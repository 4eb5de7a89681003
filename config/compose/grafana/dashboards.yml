apiVersion: 1
providers:
  - name: tokentap
    type: file
    options:
      path: /etc/grafana/dashboards
