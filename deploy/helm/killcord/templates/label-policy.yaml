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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: killcord}
spec: {policyName: killcord, validationActions: [Deny]}
{{- end }}
