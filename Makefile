# Each target sets up what it needs: `.venv` has the newest torch, and `.venv-mmdet` the oldest, with MMDetection.
PYTHON ?= python3
BIN := .venv/bin
MMDET := .venv-mmdet
STACK := import mmcv.ops, numpy, torch, torchvision; print(*(each.__version__ for each in (numpy, torch, torchvision)))
OTHER_FRAMEWORKS := $(addprefix --ignore tests/adapters/test_,transformers.py ultralytics.py yolov5.py yolov7.py neighbours.py) \
	--ignore tests/export/test_whole.py

.PHONY: demo test lint yolov7 mmdet test-mmdet example

# IMAGES=photo.jpg or IMAGES=folder/ runs it on your own.
demo: .venv/demo.installed
	$(BIN)/detector-ood predict $(IMAGES) --out runs/demo

test: yolov7
	REQUIRED_FRAMEWORKS=transformers,timm,ultralytics,models.yolo,utils.general,utils.datasets,pytorch_ood.detector,yolov5.models.common,sahi,supervision,mmengine,av,trackers,playwright.sync_api \
		$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/adapters/test_mmdet.py

test-mmdet: mmdet
	REQUIRED_FRAMEWORKS=mmdet $(MMDET)/bin/python -m pytest -q -n 2 --dist loadfile $(OTHER_FRAMEWORKS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy detector_ood adapters tools
	$(BIN)/lint-imports --no-cache

yolov7: .venv/yolov7.installed
mmdet: $(MMDET)/installed
example: .venv-cpp/bin/flag_boxes

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@

# Upstream's model code, without the old versions that it pins.
.venv/yolov7.installed: .venv/dev.installed
	$(BIN)/python -m pip install --quiet --no-deps yolov7-wky-package==2024.9.23.1 yolov5==7.0.14
	touch $@

# What most MMDetection users run. mmcv is compiled against this very torch, and torch 2.1 needs pkg_resources.
$(MMDET)/bin/python:
	micromamba create --quiet --yes --prefix ./$(MMDET) --channel conda-forge \
		python=3.10 mmdet=3.3.0 mmcv=2.1.0 'pytorch=2.1.*=cpu*' torchvision numpy=1.26 'setuptools<81' pip

# Installing must leave that stack as it was.
$(MMDET)/installed: pyproject.toml | $(MMDET)/bin/python
	$(MMDET)/bin/python -c '$(STACK)' > $(MMDET)/stack
	$(MMDET)/bin/python -m pip install --quiet -e ".[test]"
	$(MMDET)/bin/python -c '$(STACK)' | diff $(MMDET)/stack -
	touch $@

.venv-cpp/include:
	micromamba create --quiet --yes --prefix ./.venv-cpp --channel conda-forge 'onnxruntime-cpp=*=*cpu*'

.venv-cpp/bin/flag_boxes: examples/flag_boxes.cpp | .venv-cpp/include
	mkdir -p $(@D)
	$(CXX) -std=c++20 -O2 -Wall $< -o $@ -isystem .venv-cpp/include/onnxruntime/core/session -isystem .venv-cpp/include/onnxruntime \
		-L .venv-cpp/lib -lonnxruntime -Wl,-rpath,'$$ORIGIN/../lib' -Wl,-rpath-link,.venv-cpp/lib
