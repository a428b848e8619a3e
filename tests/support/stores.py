"""The Hub's cache, and Ollama's and LM Studio's stores, laid out as those programs do."""

import hashlib
import json

from huggingface_hub import constants


class Stores:
    def __init__(self, root, monkeypatch):
        self.home, self.cache, self.service = root / "home", root / "cache", root / "service"
        self.ollama, self.lm_studio = self.home / ".ollama/models", self.home / ".lmstudio/models"
        monkeypatch.setenv("HOME", str(self.home))
        monkeypatch.delenv("OLLAMA_MODELS", raising=False)
        monkeypatch.setattr("sooner.finding.ollama.SERVICE_STORE", self.service)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))

    def pull(self, path, store=None, *, made_from=None, config=None, **layers):
        """`path` is the manifest's, such as "library/qwen3/8b". Returns the blob of the first layer."""
        store, listed = store or self.ollama, []
        for kind, content in {**layers, "config": config or {"model_format": "gguf"}}.items():
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            digest = hashlib.sha256(content).hexdigest()
            write(store / "blobs" / f"sha256-{digest}", content)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        listed[0] |= {"from": made_from} if made_from else {}
        host = "" if path.count("/") == 3 else "registry.ollama.ai"
        manifest = {"schemaVersion": 2, "config": listed[-1], "layers": listed[:-1]}
        write(store / "manifests" / host / path, json.dumps(manifest).encode())
        return store / "blobs" / listed[0]["digest"].replace(":", "-")

    def download(self, repo, files, commit="a" * 40, branch="main"):
        """`files` are contents by name, or a folder. Returns the snapshot."""
        files = files if isinstance(files, dict) else {path.name: path.read_bytes() for path in files.iterdir()}
        repository = self.cache / f"models--{repo.replace('/', '--')}"
        for name, content in files.items():
            link = repository / "snapshots" / commit / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(write(repository / "blobs" / hashlib.sha256(content).hexdigest(), content))
        write(repository / "refs" / branch, commit.encode())
        return repository / "snapshots" / commit


def write(path, content=b"GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
