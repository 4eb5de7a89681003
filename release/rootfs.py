"""Gathers every file of the image into a new folder: `rootfs.py PROGRAM FOLDER`.

The libraries and the root certificates are this machine's, which must be Debian 12, Ubuntu 22.04 or
later. Their glibc looks up names without loading another library.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import notices

PACKAGES = ["ca-certificates", "libc6", "libgcc-s1"]
ROOTS = "/etc/ssl/certs/ca-certificates.crt"
# The container's runtime adds `hosts` and `resolv.conf`, and takes HOME from `passwd`.
TEXTS = {
    "etc/nsswitch.conf": "hosts: files dns\n",
    "etc/passwd": "root:x:0:0::/:/bin/false\nnonroot:x:65532:65532::/home/nonroot:/bin/false\n",
    "etc/group": "root:x:0:\nnonroot:x:65532:\n",
}


def gather(program: Path, root: Path) -> None:
    # The image's user owns none of these files, and must read them all.
    os.umask(0o022)
    (root / "home/nonroot").mkdir(parents=True)
    for name in "tmp", "var/tmp":
        (root / name).mkdir(parents=True)
        (root / name).chmod(0o1777)

    def place(name: str) -> Path:
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    shutil.copyfile(program, place("usr/local/bin/tokentap")).chmod(0o755)
    for name in [*libraries(program), ROOTS, *package_notices(), "/etc/os-release"]:
        shutil.copy(name, place(name))
    for name, text in TEXTS.items():
        place(name).write_text(text)
    # Scanners read these, and they name the version of each library's source.
    for package in PACKAGES:
        place(f"var/lib/dpkg/status.d/{package}").write_text(dpkg("--status", package))

    notices.write()
    for name in "LICENSE", "LICENSE-THIRD-PARTY":
        shutil.copyfile(notices.ROOT / name, place(f"usr/share/doc/tokentap/{name}"))


def libraries(program: Path) -> list[str]:
    """The loader and all that it loads, at the paths where it looks by default."""
    listing = subprocess.check_output(["ldd", program], env={"PATH": os.defpath}, text=True)
    if "not found" in listing:
        sys.exit(f"{program} needs a library that this machine lacks. Build it here.\n{listing}")
    paths: list[str] = re.findall(r"(/\S+) \(0x", listing)
    packaged = {Path(name).name for name in dpkg("--listfiles", *PACKAGES).splitlines()}
    for path in paths:
        if Path(path).name not in packaged:
            sys.exit(f"{path} would have no notice. Add its package to PACKAGES in {__file__}.")
    return paths


def package_notices() -> list[str]:
    """A package's own notice only refers to the texts of the common licences."""
    common = map(str, Path("/usr/share/common-licenses").iterdir())
    return [*(f"/usr/share/doc/{package}/copyright" for package in PACKAGES), *common]


def dpkg(action: str, *packages: str) -> str:
    return subprocess.check_output(["dpkg-query", action, *packages], text=True)


if __name__ == "__main__":
    if len(sys.argv) != 3 or Path(sys.argv[2]).exists():
        sys.exit(__doc__)
    gather(Path(sys.argv[1]), Path(sys.argv[2]))
