"""The check that Hugging Face Hub grants the user access to a teacher."""

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from countihc.config.training import Teacher
from countihc.errors import InputError


def validate_teacher_access(teacher: Teacher) -> None:
    """Raise `InputError`, without downloading anything, if the hub denies this user access to `teacher`."""
    if not teacher.model.startswith("hf-hub:"):
        return
    repository = teacher.model.removeprefix("hf-hub:")
    config_filename = "config.json" if teacher.library == "timm" else "open_clip_config.json"
    try:
        get_hf_file_metadata(hf_hub_url(repository, config_filename))
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        raise InputError(
            f"The teacher {repository} is gated, or its name is wrong (HTTP {error.response.status_code}). Ask for "
            f"access at https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
        ) from None
