# Policies as release 0.2 takes them; between them they use every field that it added. Every later
# release must open them whole. Once 0.2 is released, never edit this file.
apiVersion: v1
kind: List
items:
- apiVersion: decant.dev/v1alpha1
  kind: EvacuationPolicy
  metadata: {name: stored-additions}
  spec:
    guests: ["stored/*"]
    migrationAttempts: 3
    onNoRoom: StopInPlace
    replaceFirst: true
