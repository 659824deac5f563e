# An example fleet with a NATS hub, the planner and three regions. The regions share nothing except the hub.
# Frankfurt has a standby, which takes over if its first machine fails.
# Oregon models a cloud region: it keeps its files in S3, and rents spot nodes.
#
#   docker compose up -d
#   docker compose exec cli sunward run -f examples/train/job.yaml
#
# No port is published by default, NATS uses TLS, and each container sees only its own site's credentials.
# Each agent serves metrics within its network, at the address in monitoring/compose-targets.json.

x-service: &service
  image: ${SUNWARD_IMAGE:-sunward:local}
  pull_policy: never
  logging: { driver: json-file, options: { max-size: 10m, max-file: "3" } }
  restart: unless-stopped
  depends_on: &after-init
    init:
      condition: service_completed_successfully

x-nats: &nats
  <<: *service
  working_dir: /site
  command: nats-server -c nats.conf

x-region: &region
  <<: *service
  command: sunward region --site /site --dir /state --metrics 0.0.0.0:9400

# Node agents run as root so that they can run each job as an unprivileged user.
x-node: &node
  <<: *service
  user: root
  command: sunward node --site /site --dir /state --emulate --metrics 0.0.0.0:9400

services:
  init:
    image: ${SUNWARD_IMAGE:-sunward:local}
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BUILD_IMAGE: ${SUNWARD_BUILD_IMAGE:-rust:1.95-bookworm}
        RUNTIME_IMAGE: ${SUNWARD_RUNTIME_IMAGE:-debian:bookworm-slim}
    user: root
    network_mode: none
    command: sh /deploy/compose-init.sh
    volumes:
      - .:/deploy:ro
      - logins:/fleet
      - clients:/fleet/clients
      - oregon-s3-site:/s3
      - hub-site:/fleet/sites/hub
      - global-site:/fleet/sites/global
      - tokyo-site:/fleet/sites/tokyo
      - frankfurt-site:/fleet/sites/frankfurt
      - frankfurt-standby-site:/fleet/sites/frankfurt-standby
      - frankfurt-store:/frankfurt-store
      - oregon-site:/fleet/sites/oregon
      - tokyo-a-0-site:/fleet/sites/tokyo/nodes/tokyo-a-0
      - tokyo-a-1-site:/fleet/sites/tokyo/nodes/tokyo-a-1
      - frankfurt-a-0-site:/fleet/sites/frankfurt/nodes/frankfurt-a-0
      - frankfurt-a-1-site:/fleet/sites/frankfurt/nodes/frankfurt-a-1

  hub-nats:
    <<: *nats
    networks: [backbone]
    volumes: ["hub-site:/site:ro"]

  global:
    <<: *service
    command: sunward global --site /site --metrics 0.0.0.0:9400
    networks: [backbone]
    volumes: ["global-site:/site:ro"]

  cli:
    <<: *service
    command: sleep infinity
    environment:
      SUNWARD_CLIENT: /clients/research.json
    networks: [tokyo]
    volumes: ["clients:/clients:ro"]

  # The dashboard starts only with `--profile dashboard`. Its port is the only one published, on loopback only.
  dashboard:
    <<: *service
    profiles: [dashboard]
    command: sunward dashboard --clients /clients/tokyo --listen 0.0.0.0:7440
    ports: ["127.0.0.1:7440:7440"]
    networks: [tokyo]
    volumes: ["clients:/clients:ro"]

  tokyo-nats:
    <<: *nats
    networks: [backbone, tokyo]
    volumes: ["tokyo-site:/site:ro"]

  tokyo:
    <<: *region
    networks: [tokyo]
    volumes: ["tokyo-site:/site:ro", "tokyo-state:/state"]

  tokyo-a-0:
    <<: *node
    networks: [tokyo]
    volumes: ["tokyo-a-0-site:/site:ro", "tokyo-a-0-state:/state"]

  tokyo-a-1:
    <<: *node
    networks: [tokyo]
    volumes: ["tokyo-a-1-site:/site:ro", "tokyo-a-1-state:/state"]

  frankfurt-nats:
    <<: *nats
    networks: [backbone, frankfurt]
    volumes: ["frankfurt-site:/site:ro"]

  frankfurt:
    <<: *region
    networks: [frankfurt]
    volumes: ["frankfurt-site:/site:ro", "frankfurt-state:/state", "frankfurt-store:/store"]

  frankfurt-standby-nats:
    <<: *nats
    networks: [backbone, frankfurt]
    volumes: ["frankfurt-standby-site:/site:ro"]

  frankfurt-standby:
    <<: *region
    networks: [frankfurt]
    volumes: ["frankfurt-standby-site:/site:ro", "frankfurt-standby-state:/state", "frankfurt-store:/store"]

  frankfurt-a-0:
    <<: *node
    networks: [frankfurt]
    volumes: ["frankfurt-a-0-site:/site:ro", "frankfurt-a-0-state:/state"]

  frankfurt-a-1:
    <<: *node
    networks: [frankfurt]
    volumes: ["frankfurt-a-1-site:/site:ro", "frankfurt-a-1-state:/state"]

  oregon-nats:
    <<: *nats
    networks: [backbone, oregon]
    volumes: ["oregon-site:/site:ro"]

  oregon:
    <<: *region
    # This region runs as root because its spot nodes' agents are processes in the same container.
    user: root
    networks: [oregon]
    volumes: ["oregon-site:/site:ro", "oregon-state:/state"]

  oregon-s3:
    image: ${SUNWARD_S3_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    depends_on: *after-init
    user: root
    entrypoint: [sh, -ac]
    command:
      - . /site/environment; exec weed server -dir=/data -ip=127.0.0.1 -master.volumeSizeLimitMB=1000 -volume.max=100 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    networks: [oregon]
    volumes: ["oregon-s3-site:/site:ro", "oregon-s3-state:/data"]

networks:
  backbone:
  tokyo:
  frankfurt:
  oregon:

volumes:
  logins:
  clients:
  hub-site:
  global-site:
  tokyo-site:
  tokyo-state:
  tokyo-a-0-site:
  tokyo-a-0-state:
  tokyo-a-1-site:
  tokyo-a-1-state:
  frankfurt-site:
  frankfurt-state:
  frankfurt-standby-site:
  frankfurt-standby-state:
  frankfurt-store:
  frankfurt-a-0-site:
  frankfurt-a-0-state:
  frankfurt-a-1-site:
  frankfurt-a-1-state:
  oregon-site:
  oregon-state:
  oregon-s3-site:
  oregon-s3-state:
