# The default stack. ./run builds .conda/ from this file; conda and mamba read it too.
name: d2_syncbn
channels:
  - conda-forge
dependencies:
  - python 3.12.*
  - pytorch 2.10.* cpu*
  - detectron2 ==0.6 cpu*
  - torchvision
  - fvcore
  - iopath
  - py-opencv * headless*
  - setuptools <81  # detectron2's model_zoo, which tests use, imports pkg_resources
  - shapely  # detectron2 crops polygons with it
  - defusedxml
  - orjson
  - safetensors
  - huggingface_hub
  # Tests and lint.
  - pip
  - python-build
  - pytest
  - pytest-xdist
  - hypothesis
  - psutil
  - timm
  - transformers
  - lightning
  - accelerate
  - scipy
  - ruff
  - mypy
  - pip:
      - hotcoco>=1.3
      - torchdata
