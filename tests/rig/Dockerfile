# The same as the last stage of deploy/Dockerfile, but with a binary that is already built.
ARG RUNTIME_IMAGE
FROM ${RUNTIME_IMAGE}
RUN useradd --create-home sunward && install -d -o sunward -m 0700 /state
COPY sunward /usr/local/bin/
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER sunward
WORKDIR /home/sunward
ENTRYPOINT ["tini", "--"]
