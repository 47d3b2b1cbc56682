# slotguard as an image volume: CloudNativePG 1.27 or later, and PostgreSQL 18. See docs/install.md.
# This manifest has been checked against the API of 1.27 and 1.30, but has not run on Kubernetes.

apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: example
spec:
  instances: 3
  imageName: ghcr.io/cloudnative-pg/postgresql:18-minimal-trixie
  storage:
    size: 10Gi
  postgresql:
    extensions:
      - name: slotguard
        image:
          reference: registry.example.com/slotguard:0.3.0-pg18
    shared_preload_libraries: [slotguard]
    parameters:
      wal_level: logical
  replicationSlots:
    highAvailability:
      # That is the server's own slot sync, which slotguard replaces.
      synchronizeLogicalDecoding: false
    synchronizeReplicas:
      enabled: true
      # The operator copies every physical slot to the standbys. The pin belongs on the primary alone.
      excludePatterns: ["^slotguard_"]
---
apiVersion: postgresql.cnpg.io/v1
kind: Database
metadata:
  name: example-app
spec:
  name: app
  owner: app
  cluster:
    name: example
  extensions:
    - name: slotguard
