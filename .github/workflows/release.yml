# A tag such as v0.1.0 makes a release with binaries, and an image in the repository's registry.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag names the crate's version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  ci:
    needs: version
    uses: ./.github/workflows/ci.yml

  build:
    needs: ci
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # The archive's binary is the image's: one build, which needs Debian 12's glibc or a later one.
      - name: Build the image and the archive
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
          name=tokentap-${GITHUB_REF_NAME#v}-$ARCH-linux
          docker build --tag "$image" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$image" --version
          mkdir "$name"
          docker cp "$(docker create "$image"):/usr/local/bin/tokentap" "$name"
          cp LICENSE README.md "$name"
          tar --create --gzip --owner=0 --group=0 --file "$name.tar.gz" "$name"
          docker push "$image"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: tokentap-*.tar.gz
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Publish one image for both architectures, and the archives with their checksums
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          tags=(--tag "$image:$version") flags=(--verify-tag --generate-notes)
          if [[ $version == *-* ]]; then
            flags+=(--prerelease)
          else
            tags+=(--tag "$image:latest")
          fi
          docker buildx imagetools create "${tags[@]}" "$image:$version-"{x86_64,aarch64}
          sha256sum tokentap-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" tokentap-*.tar.gz SHA256SUMS
