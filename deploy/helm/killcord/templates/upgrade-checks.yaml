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
