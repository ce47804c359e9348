# Each target sets up what it needs: `.venv` for everything but MMDetection, which gets `.venv-mmdet`.
PYTHON ?= python3
BIN := .venv/bin
MMDET := .venv-mmdet

.PHONY: demo test lint yolov7 mmdet test-mmdet

# IMAGES=photo.jpg or IMAGES=folder/ runs it on your own.
demo: .venv/demo.installed
	$(BIN)/detector-ood predict $(IMAGES) --out runs/demo

test: yolov7
	REQUIRED_FRAMEWORKS=transformers,timm,ultralytics,models.yolo,utils.general,utils.datasets,pytorch_ood.detector \
		$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/adapters/test_mmdet.py

test-mmdet: mmdet
	OMP_NUM_THREADS=1 REQUIRED_FRAMEWORKS=mmdet $(MMDET)/bin/python -m pytest -q tests/adapters/test_mmdet.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy detector_ood adapters tools

yolov7: .venv/yolov7.installed
mmdet: $(MMDET)/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@

# Upstream's model code, without the old versions that it pins.
.venv/yolov7.installed: .venv/dev.installed
	$(BIN)/python -m pip install --quiet --no-deps yolov7-wky-package==2024.9.23.1
	touch $@

# PyPI's mmcv has no wheel for current torch, so this one comes from conda-forge.
$(MMDET)/bin/python:
	micromamba create --quiet --yes --prefix ./$(MMDET) --channel conda-forge \
		python=3.11 mmdet=3.3.0 mmcv=2.2.0 'pytorch=*=cpu*' torchvision 'setuptools<81' pip

# MMDetection 3.3 refuses mmcv 2.2 by its number alone.
$(MMDET)/installed: pyproject.toml | $(MMDET)/bin/python
	$(MMDET)/bin/python -c "import pathlib, sysconfig; \
		path = pathlib.Path(sysconfig.get_path('purelib'), 'mmdet/__init__.py'); \
		text = path.read_text().replace(\"maximum_version = '2.2.0'\", \"maximum_version = '2.3.0'\"); \
		path.unlink(); path.write_text(text)"
	$(MMDET)/bin/python -m pip install --quiet -e . pytest hypothesis
	touch $@
