{{- if .Values.fence.enabled }}
{{- $name := printf "decant-fence.%s" .Release.Namespace }}
{{- $labels := include "decant.labels" (dict "root" . "component" "fence") }}
{{- $accounts := list }}
{{- range .Values.fence.serviceAccounts }}
{{- $accounts = append $accounts (. | replace "/" ":" | replace "." "[.]" | replace "*" "[^:]+") }}
{{- end }}
{{- $capk := printf "request.userInfo.username.matches('^system:serviceaccount:(%s)$')" (join "|" $accounts) }}
{{- $probe := "object != null && object.metadata.?annotations[?'decant.dev/fence-probe'].hasValue()" }}
# The fence keeps CAPK from starting an eviction of its own. The decider finds it by its labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: ["*"]
        resources: [kubevirtmachines, kubevirtmachines/status]
        operations: [UPDATE]
      - apiGroups: [kubevirt.io]
        apiVersions: ["*"]
        resources: [virtualmachineinstances]
        operations: [DELETE]
      - apiGroups: [kubevirt.io]
        apiVersions: ["*"]
        resources: [virtualmachineinstancemigrations]
        operations: [CREATE]
  matchConditions:
    - name: capk-or-probe
      expression: {{ printf "%s || (%s)" $capk $probe | quote }}
  validations:
    # The decider sends this annotation in a dry run, and looks for these words in the answer.
    - expression: {{ printf "!(%s)" $probe | quote }}
      message: the Decant fence is in force
      reason: Forbidden
    - expression: request.operation == 'UPDATE'
      message: Decant evacuates the VMs of this namespace, so CAPK may not migrate or delete a VMI
      reason: Forbidden
    # CAPK writes its deadline before it cordons, and stops at the error. It may still remove it.
    - expression: >-
        request.operation != 'UPDATE' ||
        ['capk.cluster.x-k8s.io/vmi-deletion-grace-time', 'capk.cluster.x-k8s.io/migration-submitted'].all(key,
          !object.metadata.?annotations[?key].hasValue() ||
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
      message: Decant evacuates the VMs of this namespace, so CAPK may not start an eviction
      reason: Forbidden
    # Cluster API copies this failure to the Machine for good. Up to v1.10 that gets it replaced.
    - expression: >-
        request.operation != 'UPDATE' ||
        !object.?status.?failureMessage.orValue('').contains('marked for eviction') ||
        oldObject.?status.?failureMessage.orValue('').contains('marked for eviction')
      message: Decant evacuates the VMs of this namespace, so an eviction is no failure of the machine
      reason: Forbidden
    # Unless the run strategy is Always or Manual, CAPK takes a finished VMI for such a failure, even
    # one that Decant has stopped to start it elsewhere. The decider keeps this annotation meanwhile.
    - expression: >-
        request.operation != 'UPDATE' ||
        !oldObject.metadata.?annotations[?'decant.dev/restarting'].hasValue() ||
        !object.?status.?failureMessage.orValue('').contains('permanent finalized state') ||
        oldObject.?status.?failureMessage.orValue('').contains('permanent finalized state')
      message: Decant is restarting this VM, so a finished VMI is no failure of the machine
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        decant.dev/managed: "true"
{{- end }}
