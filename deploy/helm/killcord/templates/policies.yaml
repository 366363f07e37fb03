{{- if .Values.node.enabled }}
# A label that guards nothing is refused, so that nobody believes in it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: killcord}
spec:
  matchConstraints:
    objectSelector: {matchExpressions: [{key: killcord/guard, operator: Exists}]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: labelled
      expression: "has(object.metadata.labels) && 'killcord/guard' in object.metadata.labels"
  validations:
    - expression: "object.metadata.labels['killcord/guard'] in ['enforce', 'observe']"
      message: the label killcord/guard must be enforce or observe, in lower case
    - expression: {{ printf "!(object.metadata.name in %s)" (include "killcord.exempt" .) | quote }}
      message: Killcord's own namespace and the system's are never guarded
---
# A pod keeps the scopes that it joined with, so a stop on a later one would miss it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: killcord-scopes}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {killcord/guard: enforce}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}]
  validations:
    - expression: >-
        object.metadata.?annotations[?'killcord/scopes'].orValue('') ==
        oldObject.metadata.?annotations[?'killcord/scopes'].orValue('')
      message: a guarded pod keeps its scopes; change killcord/scopes in its template, or replace the pod
{{- range list "killcord" "killcord-scopes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ . }}}
spec: {policyName: {{ . }}, validationActions: [Deny]}
{{- end }}
{{- end }}
