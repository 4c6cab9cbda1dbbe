"""The `policy/` folder: plain arrays, the architecture and labels as JSON, and a script."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import Schema
from jaxoffpac.logs.data.restriction import Restriction
from jaxoffpac.logs.policies import deployment
from jaxoffpac.logs.policies.network_policy import NetworkPolicy
from jaxoffpac.logs.policies.policy import Architecture, Policy, TablePolicy
from jaxoffpac.logs.policies.portable.arithmetic import of_stage
from jaxoffpac.logs.policies.staged_policy import StagedPolicy
from jaxoffpac.logs.policies.tree_policy import TreePolicy
from jaxoffpac.logs.reading.table_writer import write_table
from jaxoffpac.storage import folders, manifests, npz
from jaxoffpac.sweeps.results.exported_policy import ExportedPolicy

FOLDER = "policy"
ARRAYS = "parameters.npz"


def write_policy(policy: Policy, parent: Path) -> None:
    """Write `policy/`, and beside it the policy's readable forms, into a draft output folder."""
    (folder := parent / FOLDER).mkdir()
    _write(policy, folder, parent)
    manifests.write_manifest(folder, "policy", _details(policy))


def save_policy(policy: Policy, folder: Path, overwrite: bool) -> None:
    """Write all of those files into one folder."""
    with folders.output_folder(folder, "policy", _details(policy), overwrite) as draft:
        _write(policy, draft, draft)


def _write(policy: Policy, folder: Path, readable: Path) -> None:
    npz.write_arrays(folder / ARRAYS, policy.parameters()[1])
    (folder / "predict.py").write_text(deployment.script(), encoding="utf-8")
    for name, text in policy.texts().items():
        (readable / name).write_text(text, encoding="utf-8", newline="")
    if isinstance(policy, TablePolicy):
        write_table(policy.to_frame(), readable / "policy.csv")


def _details(policy: Policy) -> dict[str, object]:
    return {
        "method": deployment.method(details := policy.details()),
        **details,
        "max_share": dict(policy.max_share),
        "learned_from": policy.learned_from,
    }


def load_policy(folder: str | Path) -> Policy | ExportedPolicy:
    """Load a policy from the folder that `improve` or a sweep's `export_policy` wrote."""
    folder = Path(folder)
    folders.finish_saving(folder.parent if folder.name == FOLDER else folder)
    folders.finish_saving(folder)
    folder = folder / FOLDER if (folder / FOLDER / manifests.MANIFEST).exists() else folder
    manifest = manifests.read_manifest(folder, "policy")
    try:
        if manifest["architecture"]["kind"] == ExportedPolicy.KIND:
            return ExportedPolicy.restore(
                manifest["architecture"], npz.read_arrays(folder / ARRAYS)
            )
        policy = _restored(manifest, npz.read_arrays(folder / ARRAYS))
        budget, origin = dict(manifest.get("max_share", {})), str(manifest.get("learned_from", ""))
        return dataclasses.replace(policy, max_share=budget, learned_from=origin)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"The policy in {folder} is damaged: {error}") from error


def _restored(details: Mapping, arrays: dict[str, np.ndarray]) -> Policy:
    """The inverse of `Policy.details`."""
    schema, architecture = Schema.from_json(details["schema"]), details["architecture"]
    policy, allowed = (
        KINDS[architecture["kind"]](schema, architecture, arrays),
        details.get("allowed"),
    )
    return dataclasses.replace(policy, restriction=allowed and Restriction.from_json(allowed))


def _staged(schema: Schema, architecture: Architecture, arrays: dict[str, np.ndarray]) -> Policy:
    saved = architecture.get("rules", ())
    rules = (_restored(each, of_stage(arrays, number)) for number, each in enumerate(saved))
    return StagedPolicy(schema, tuple(rules), tuple(architecture.get("headers", ())))


def _table(schema: Schema, _: Architecture, arrays: dict[str, np.ndarray]) -> Policy:
    table = checks.numbers("table", arrays["table"], schema.shape)
    return TablePolicy(schema, table, checks.numbers("unseen", arrays["unseen"], schema.shape[1:]))


KINDS: dict[str, Callable[[Schema, Architecture, dict[str, np.ndarray]], Policy]] = {
    "table": _table,
    "mlp": NetworkPolicy.restore,
    "tree": TreePolicy.restore,
    "stages": _staged,
}
