FROM rust:1.95-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    python3 release/notices.py && \
    cargo build --release --locked --bin tokentap && cp target/release/tokentap /tokentap

# glibc and CA roots of the same Debian release, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /tokentap /usr/local/bin/tokentap
COPY --from=build /src/LICENSE /src/LICENSE-THIRD-PARTY /usr/share/doc/tokentap/
# Loopback, the usual default, cannot be reached from outside a container. A file wins over these.
ENV TOKENTAP_DEFAULT_LISTEN=0.0.0.0:8400 TOKENTAP_DEFAULT_ADMIN_LISTEN=0.0.0.0:8401
EXPOSE 8400 8401
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/tokentap"]
