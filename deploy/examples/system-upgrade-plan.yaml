# Has system-upgrade-controller patch and reboot each host that a HostMaintenance has emptied.
# Checked against that controller's source, and never run. See docs/patching.md.
apiVersion: upgrade.cattle.io/v1
kind: Plan
metadata:
  name: patch-and-reboot
  namespace: system-upgrade
spec:
  # A host gets one Job for each version, so change it before each maintenance.
  version: round-1
  # No `cordon` and no `drain`: with either, the controller would uncordon the host when the Job ends.
  nodeSelector:
    matchLabels:
      decant.dev/maintenance: empty
  # At least the maintenance's maxParallel.
  concurrency: 10
  jobActiveDeadlineSecs: 3600
  serviceAccountName: system-upgrade
  tolerations:
    - operator: Exists
  upgrade:
    # Without a tag, the version would be taken for one.
    image: docker.io/library/busybox:1.37
    command: [chroot, /host, /bin/sh, -euc]
    args:
      - |
        # A Job whose end the reboot cut off is tried again, and must not reboot again.
        stamp=/var/lib/decant-patched-$SYSTEM_UPGRADE_PLAN_LATEST_HASH
        [ ! -e "$stamp" ] || exit 0
        systemd-run --wait --pipe --setenv=DEBIAN_FRONTEND=noninteractive sh -c 'apt-get update && apt-get -y dist-upgrade'
        touch "$stamp"
        systemd-run --on-active=10 --timer-property=AccuracySec=1s systemctl reboot
