# Overrides for deploy/compose.yaml. Jobs and the client log what they observe to a folder that the test reads.

x-witnessed: &witnessed
  volumes: ["${SUNWARD_WITNESS}:/witness"]

services:
  init:
    <<: *witnessed
    command: sh /deploy/compose-init.sh --policy /witness/policy.toml
  cli:
    <<: *witnessed
    networks: [tokyo, frankfurt, oregon]
  tokyo-a-0: *witnessed
  tokyo-a-1: *witnessed
  frankfurt-a-0: *witnessed
  frankfurt-a-1: *witnessed
  oregon: *witnessed
