# This one image serves every role: the NATS servers, the planner, regions, node agents and the client.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/sunward --root /built

FROM ${RUNTIME_IMAGE}
# The example jobs need Python. tini reaps the job supervisors that outlive a node agent.
RUN dpkg -s ca-certificates nats-server python3 tini tzdata >/dev/null 2>&1 \
    || (apt-get update \
        && apt-get install -y --no-install-recommends ca-certificates nats-server python3 tini tzdata \
        && rm -rf /var/lib/apt/lists/*)
RUN useradd --create-home sunward && install -d -o sunward -m 0700 /state
COPY --from=build /built/bin/sunward /usr/local/bin/
COPY --chown=sunward examples /home/sunward/examples
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER sunward
WORKDIR /home/sunward
ENTRYPOINT ["tini", "--"]
CMD ["sunward", "--help"]
