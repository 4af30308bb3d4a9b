# A container in which shutfast's `native` back end works, with no --privileged and no added capability.
#
#   docker compose -f deploy/compose.yaml run --rm shutfast
#
# For your own service, copy `security_opt` into it, and put seccomp.json beside your Compose file.
# docs/containers.md says what each option opens, and what an Ubuntu host needs first.
services:
  shutfast:
    image: ${SHUTFAST_IMAGE:-python:3.12-slim}
    command: [shutfast, doctor]
    # With /proc unmasked, the container's root can change the host kernel's settings. Other users cannot.
    user: ${SHUTFAST_USER:-1000:1000}
    volumes:
      - type: bind
        source: ${SHUTFAST_BIN:-../target/release/shutfast}
        target: /usr/local/bin/shutfast
        read_only: true
        bind:
          create_host_path: false
    security_opt:
      # Allows a user namespace, and mounts inside it.
      - seccomp=./seccomp.json
      # The kernel gives a sandbox no /proc of its own while parts of the container's are covered.
      - systempaths=unconfined
      # Docker's default AppArmor profile denies every mount.
      - apparmor=${SHUTFAST_APPARMOR:-unconfined}
      # Keeps an ordinary user from becoming root through a setuid program.
      - no-new-privileges=true
