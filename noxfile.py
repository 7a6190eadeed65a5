"""The matrix of versions and systems. `nox` runs all of it; what follows `--` goes to pytest.

It needs micromamba, since each Python comes from conda-forge. `.ci/wine` says what `windows` needs.
"""

import configparser
import os

import nox

nox.options.default_venv_backend = "micromamba"
nox.options.reuse_venv = "yes"
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
#: What the tests use, and cannot be installed beside the lowest torch or numpy. Its tests are skipped there.
NEEDS_NEWER = "monai", "datasets"


@nox.session(python=PYTHONS)
def newest(session):
    """The newest release of everything."""
    install(session, "--upgrade", "--editable", ".[test]")
    run_tests(session)


@nox.session(python=PYTHONS[0])
def lowest(session):
    """The lowest releases that setup.cfg allows."""
    (setup := configparser.ConfigParser()).read("setup.cfg")
    extras = setup["options.extras_require"]
    floors = (setup["options"]["install_requires"] + extras["dask"] + extras["s3"]).replace(">=", "==")
    wanted = (floors + extras["test"]).strip().splitlines()
    install(session, "--editable", ".", *(line for line in wanted if not line.startswith(NEEDS_NEWER)))
    run_tests(session)


@nox.session(python=PYTHONS[2])
def macos(session):
    """Linux without what macOS lacks."""
    install(session, "--upgrade", "--editable", ".[test]")
    run_tests(session, CACHEDATA_TEST_SYSTEM="macos")


@nox.session(python=False)
def windows(session):
    """A Windows CPython under Wine."""
    session.run(".ci/wine", "-m", "pytest", *(session.posargs or ["-n", "2"]), external=True)


def install(session, *arguments):
    """With uv, whose environments share one copy of torch."""
    session.install("--quiet", "uv")
    session.run_install(
        "uv", "pip", "install", "--quiet", "--python", session.virtualenv.location, *arguments
    )


def run_tests(session, **environment):
    # Two releases of numba would replace each other's loops.
    environment["NUMBA_CACHE_DIR"] = os.path.join(session.virtualenv.location, "loops")
    session.run("pytest", *(session.posargs or ["-n", "2", "-m", ""]), env=environment)
