# The image that the Containerfile builds. Every guarded namespace must be able to pull it.
image: ""
imagePullSecrets: []

# The cluster's name in scopes, as in k8s/CLUSTER/NAMESPACE. To change it, uninstall first.
cluster: main

# How long a pod may run without word from a controller. It is from 2s to 60s.
# Running pods keep the lease that they joined with.
lease: 5s

etcd:
  # With these there are three controllers. Without, there is one on a volume, for a trial.
  urls: []
  # Where the ledger is. An upgrade must keep this, and at least one of the URLs.
  prefix: /killcord
  # A Secret with ca.crt, for an etcd that has a private authority.
  caSecret: ""
  # A Secret with tls.crt and tls.key, for an etcd that wants a client certificate.
  clientSecret: ""
  # The user, and a Secret with `password`, for an etcd that wants a login.
  user: ""
  passwordSecret: ""

volume:
  size: 1Gi
  storageClass: ""

# The chart makes these two Secrets unless you name your own. You must where the chart is rendered with
# no cluster at hand, as Argo CD does, since it would make new ones each time.
adminToken:
  # With the key `token`.
  secret: ""
tls:
  # With tls.crt, tls.key and ca.crt, for killcord.NAMESPACE.svc and killcord-webhook.NAMESPACE.svc.
  secret: ""
  # The text of that ca.crt, for the API server.
  ca: ""

controller:
  # More options for `killcord serve`.
  args: []
  # A Secret with the key notify.toml, for `killcord serve --notify`.
  notifySecret: ""
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

node:
  # Without the agents there are only the controllers, and no pod is guarded from outside.
  # To turn them off later, uninstall first.
  enabled: true
  # Give it no CPU limit: a throttled agent is late, and its pods freeze.
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  # On other nodes, running pods are not guarded and new ones wait at their gates. To narrow it,
  # uninstall first.
  nodeSelector: {}
