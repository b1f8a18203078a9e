# The oldest supported stack: D2_SYNCBN_ENV=.ci/environment-torch24.yml ./run test
name: d2_syncbn_torch24
channels:
  - conda-forge
dependencies:
  - python 3.10.*
  - pytorch 2.4.* cpu*
  - detectron2 ==0.6 cpu*
  - torchvision
  - py-opencv * headless*
  - setuptools <81
  - defusedxml
  - orjson
  - safetensors
  - pip
  - pytest
  - hypothesis
  - psutil
  - pip:
      - hotcoco>=1.3
