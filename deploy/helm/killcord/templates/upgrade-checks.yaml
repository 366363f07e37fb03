{{- /* Only an uninstall lets pods go, so a change that would strand them is refused. */}}
{{- with (lookup "apps/v1" "DaemonSet" .Release.Namespace "killcord-node").spec }}
{{- $pod := .template.spec }}
{{- if not $.Values.node.enabled }}
{{- fail "node.enabled=false would leave the guarded pods frozen; uninstall first, which lets them go" }}
{{- end }}
{{- range $label, $value := $.Values.node.nodeSelector }}
{{- if ne (toString $value) (get $pod.nodeSelector $label) }}
{{- fail (printf "node.nodeSelector.%s could take the agent from a node, and leave its pods frozen; uninstall first, which lets them go" $label) }}
{{- end }}
{{- end }}
{{- if not (contains (printf "\"--cluster=%v\"" $.Values.cluster | lower) (toJson $pod.containers | lower)) }}
{{- fail "running pods keep the cluster's name in their scopes, so a stop on the new name would miss them; set `cluster` as before, or uninstall first" }}
{{- end }}
{{- end }}
{{- /* On another store the controllers would start a new ledger, which has no stop and holds every worker. */}}
{{- with (lookup "apps/v1" "StatefulSet" .Release.Namespace "killcord").spec }}
{{- $args := (first .template.spec.containers).args }}
{{- $isSame := and (not $.Values.etcd.urls) (has "--data=/data/ledger" $args) }}
{{- range $arg := $args }}
{{- if and (hasPrefix "--etcd=" $arg) (has (printf "--etcd-prefix=%s" $.Values.etcd.prefix) $args) }}
{{- range join "," $.Values.etcd.urls | splitList "," }}
{{- $isSame = or $isSame (has . (trimPrefix "--etcd=" $arg | splitList ",")) }}
{{- end }}
{{- end }}
{{- end }}
{{- if not $isSame }}
{{- fail (printf "these values name another store, so every stop would be lost and every pod frozen; keep `etcd.prefix` and one of `etcd.urls`, as --reuse-values does. If the ledger has been moved there, first run: kubectl delete statefulset killcord -n %s --cascade=orphan" $.Release.Namespace) }}
{{- end }}
{{- end }}
