import os
import shutil

# Triton reads this when it is imported, and transformers imports it.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
