"""A user's own module, which adds one of each kind of part through public names only."""

import os
import shutil

from transformers import AutoConfig, LlamaConfig

from archspan.checkpoint.store import STORES, FolderStore
from archspan.data.sources import SOURCES, Rows
from archspan.engine.objectives import OBJECTIVES
from archspan.models import FAMILIES, Decoder


class LocalConfig(LlamaConfig):
    model_type = "local"


AutoConfig.register("local", LocalConfig)


@FAMILIES.register("local")
class Local(Decoder):
    """Every token sees only the last `local_span` tokens."""

    def attention_options(self, layer):
        return {"window": self.config.local_span}


@OBJECTIVES.register("with_z_loss")
def with_z_loss(scores):
    return scores.normalizer - scores.target + 0.1 * scores.normalizer**2


@STORES.register("vault")
class Vault(FolderStore):
    """Keeps archives beside the run, as a store on an object service would keep objects."""

    def archive(self, step):
        return self.out.parent / "vault" / f"{step}.zip"

    def steps(self):
        return sorted(int(path.stem) for path in self.out.parent.glob("vault/*.zip"))

    def fetch(self, step):
        folder = self.out.parent / "fetched" / f"{os.getpid()}-{step}"
        if not folder.exists():
            shutil.unpack_archive(self.archive(step), folder)
        return folder

    def commit(self, step):
        self.archive(step).parent.mkdir(exist_ok=True)
        shutil.move(shutil.make_archive(str(self.staging(step)), "zip", self.staging(step)), self.archive(step))

    def delete(self, step):
        self.archive(step).unlink()


@SOURCES.register("tables")
def tables(request):
    """Multiplication tables up to the number after the colon."""
    numbers = range(1, int(request.argument) + 1)
    return Rows(request.argument, lambda: (" ".join(f"{a}x{b}={a * b}" for b in numbers) for a in numbers))
