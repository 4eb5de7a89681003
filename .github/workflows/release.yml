# A tag such as v0.1.0 makes a release with archives and wheels, and an image in the repository's
# registry. The wheels also go to PyPI once the repository's variable PUBLISH_TO_PYPI is `true`.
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
          docker run --rm --read-only --cap-drop ALL "$image" demo --seconds 3
          mkdir "$name"
          container=$(docker create "$image")
          docker cp "$container:/usr/local/bin/tokentap" "$name"
          docker cp "$container:/usr/share/doc/tokentap/LICENSE-THIRD-PARTY" "$name"
          cp LICENSE README.md "$name"
          tar --create --gzip --owner=0 --group=0 --file "$name.tar.gz" "$name"
          docker push "$image"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: tokentap-*.tar.gz
          if-no-files-found: error

  wheels:
    needs: ci
    strategy:
      matrix:
        # Each runner builds for itself, so it can run its wheel, and the notices are its platform's.
        # The containers have glibc 2.28. On macOS the action builds on the host.
        include:
          - {runner: ubuntu-24.04, container: quay.io/pypa/manylinux_2_28_x86_64}
          - {runner: ubuntu-24.04-arm, container: quay.io/pypa/manylinux_2_28_aarch64}
          - {runner: macos-15-intel}
          - {runner: macos-15}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the oldest Rust that the crate supports
        id: rust
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal
          rustup default "$version"
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "target=$(rustc --print=host-tuple)" >>"$GITHUB_OUTPUT"
      # The action calls maturin itself, and not the backend that would write the notices.
      - run: python release/notices.py
      - uses: PyO3/maturin-action@v1
        with:
          maturin-version: v1.17.1
          rust-toolchain: ${{ steps.rust.outputs.version }}
          target: ${{ steps.rust.outputs.target }}
          manylinux: "2_28"
          container: ${{ matrix.container }}
          args: --release --out dist
      - name: Install the wheel and run it
        run: |
          pip install --no-index dist/*.whl
          pip show --files tokentap | grep LICENSE-THIRD-PARTY
          tokentap demo --seconds 3
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  publish:
    needs: [build, wheels]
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
      - name: Publish one image for both architectures, and the files with their checksums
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
          sha256sum tokentap-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" tokentap-* SHA256SUMS

  # PyPI must know this workflow and this environment as a trusted publisher of the project.
  pypi:
    needs: publish
    if: vars.PUBLISH_TO_PYPI == 'true'
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: wheel-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
