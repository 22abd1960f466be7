# The quicpath command. docs/operate.md tells how to run it.

FROM docker.io/library/rust:1.95-slim-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        build-essential clang libclang-dev libelf-dev pkg-config zlib1g-dev
WORKDIR /source
COPY . .
RUN cargo install --locked --path userspace/cli --root /built

FROM docker.io/library/debian:bookworm-slim
# The certificates are for `quicpath get`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libelf1 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 quicpath \
    && useradd --uid 65532 --gid 65532 --no-create-home --shell /usr/sbin/nologin quicpath
COPY --from=build /built/bin/quicpath /usr/local/bin/quicpath
# A number, so that Kubernetes can verify `runAsNonRoot`.
USER 65532:65532
EXPOSE 4433/udp
ENTRYPOINT ["quicpath"]
CMD ["serve"]
