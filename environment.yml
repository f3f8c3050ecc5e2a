# conda env create -f environment.yml && conda activate devsafe && make run-all
# Conda supplies the toolchain. `make` then installs the pinned packages of constraints.txt into .venv.
name: devsafe
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - make
  - cxx-compiler
