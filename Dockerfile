FROM rust:1.95-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin tokentap && \
    python3 release/rootfs.py target/release/tokentap /rootfs

# This stage needs no base image. To build it alone, from a program that you have built:
#   python3 release/rootfs.py PROGRAM FOLDER/rootfs
#   docker build --build-context build=FOLDER .
FROM scratch
COPY --from=build /rootfs /
COPY --from=build --chown=65532:65532 /rootfs/home /home
# Loopback, the usual default, cannot be reached from outside a container. A file wins over these.
ENV TOKENTAP_DEFAULT_LISTEN=0.0.0.0:8400 TOKENTAP_DEFAULT_ADMIN_LISTEN=0.0.0.0:8401
EXPOSE 8400 8401
USER 65532:65532
WORKDIR /home/nonroot
ENTRYPOINT ["/usr/local/bin/tokentap"]
