FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --profile dist --features kubernetes && scripts/image-root target/dist/killcord /image

# The executable and its libraries, with no shell.
FROM scratch
COPY --from=build /image /
USER 65532:65532
EXPOSE 7117
ENTRYPOINT ["/usr/bin/killcord"]
