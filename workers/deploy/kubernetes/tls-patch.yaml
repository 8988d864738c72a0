# Gives the workers in workers.yaml the certificate in the secret tffrun-tls. It is a JSON patch.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls_cert=/etc/tffrun/tls/tls.crt
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls_key=/etc/tffrun/tls/tls.key
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: { name: tls, mountPath: /etc/tffrun/tls, readOnly: true }
- op: add
  path: /spec/template/spec/volumes/-
  value:
    name: tls
    secret: { secretName: tffrun-tls, defaultMode: 0440 }
