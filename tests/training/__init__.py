import pytest
import transformers

if transformers.__version__.startswith("4."):
    pytest.skip("training needs transformers 5, which `make test` has", allow_module_level=True)
