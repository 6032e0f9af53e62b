# From the clone: conda env create -f environment.yml && conda activate evalkit
name: evalkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11
  - jupyterlab
  - matplotlib
  - pandas
  - line_profiler
  - cloudpickle
  - msgspec
  - psutil
  - rich
  - scipy
  - threadpoolctl
  - tqdm
  - nilearn
  - scikit-learn
  - pip
  - pip:
      - --editable .[notebooks]
