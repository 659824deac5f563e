# A hub, the global planner and three regions that share nothing but the hub.
#
#   docker compose up -d
#   docker compose exec cli sunward run -f examples/train/job.yaml
#
# No port is published, and each container sees only its own credentials.

x-service: &service
  image: ${SUNWARD_IMAGE:-sunward:local}
  pull_policy: never
  restart: unless-stopped
  depends_on:
    init:
      condition: service_completed_successfully

x-nats: &nats
  <<: *service
  command: nats-server -c /site/nats.conf

x-region: &region
  <<: *service
  command: sunward region --site /site --dir /state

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
    command: sh -c "sunward init --out /fleet --host '{site}-nats' --listen 0.0.0.0 && chown -R sunward /fleet"
    volumes:
      - logins:/fleet
      - clients:/fleet/clients
      - hub-site:/fleet/sites/hub
      - global-site:/fleet/sites/global
      - tokyo-site:/fleet/sites/tokyo
      - tokyo-node-site:/fleet/sites/tokyo/node
      - frankfurt-site:/fleet/sites/frankfurt
      - frankfurt-node-site:/fleet/sites/frankfurt/node
      - oregon-site:/fleet/sites/oregon
      - oregon-node-site:/fleet/sites/oregon/node

  hub-nats:
    <<: *nats
    networks: [backbone]
    volumes: ["hub-site:/site:ro"]

  global:
    <<: *service
    command: sunward global --site /site
    networks: [backbone]
    volumes: ["global-site:/site:ro"]

  cli:
    <<: *service
    command: sleep infinity
    environment:
      SUNWARD_CLIENT: /clients/research.json
    networks: [tokyo]
    volumes: ["clients:/clients:ro"]

  tokyo-nats:
    <<: *nats
    networks: [backbone, tokyo]
    volumes: ["tokyo-site:/site:ro"]

  tokyo:
    <<: *region
    networks: [tokyo]
    volumes: ["tokyo-site:/site:ro", "tokyo-node-site:/site/node:ro", "tokyo-state:/state"]

  tokyo-a-0:
    <<: *service
    command: sunward node --site /site --dir /state --cluster tokyo-a --name tokyo-a-0 --address tokyo-a-0
    networks: [tokyo]
    volumes: ["tokyo-node-site:/site:ro", "tokyo-a-0:/state"]

  tokyo-a-1:
    <<: *service
    command: sunward node --site /site --dir /state --cluster tokyo-a --name tokyo-a-1 --address tokyo-a-1
    networks: [tokyo]
    volumes: ["tokyo-node-site:/site:ro", "tokyo-a-1:/state"]

  frankfurt-nats:
    <<: *nats
    networks: [backbone, frankfurt]
    volumes: ["frankfurt-site:/site:ro"]

  frankfurt:
    <<: *region
    networks: [frankfurt]
    volumes: ["frankfurt-site:/site:ro", "frankfurt-node-site:/site/node:ro", "frankfurt-state:/state"]

  frankfurt-a-0:
    <<: *service
    command: sunward node --site /site --dir /state --cluster frankfurt-a --name frankfurt-a-0 --address frankfurt-a-0
    networks: [frankfurt]
    volumes: ["frankfurt-node-site:/site:ro", "frankfurt-a-0:/state"]

  frankfurt-a-1:
    <<: *service
    command: sunward node --site /site --dir /state --cluster frankfurt-a --name frankfurt-a-1 --address frankfurt-a-1
    networks: [frankfurt]
    volumes: ["frankfurt-node-site:/site:ro", "frankfurt-a-1:/state"]

  oregon-nats:
    <<: *nats
    networks: [backbone, oregon]
    volumes: ["oregon-site:/site:ro"]

  oregon:
    <<: *region
    networks: [oregon]
    volumes: ["oregon-site:/site:ro", "oregon-node-site:/site/node:ro", "oregon-state:/state"]

  oregon-a-0:
    <<: *service
    command: sunward node --site /site --dir /state --cluster oregon-a --name oregon-a-0 --address oregon-a-0
    networks: [oregon]
    volumes: ["oregon-node-site:/site:ro", "oregon-a-0:/state"]

  oregon-a-1:
    <<: *service
    command: sunward node --site /site --dir /state --cluster oregon-a --name oregon-a-1 --address oregon-a-1
    networks: [oregon]
    volumes: ["oregon-node-site:/site:ro", "oregon-a-1:/state"]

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
  tokyo-node-site:
  tokyo-state:
  tokyo-a-0:
  tokyo-a-1:
  frankfurt-site:
  frankfurt-node-site:
  frankfurt-state:
  frankfurt-a-0:
  frankfurt-a-1:
  oregon-site:
  oregon-node-site:
  oregon-state:
  oregon-a-0:
  oregon-a-1:
