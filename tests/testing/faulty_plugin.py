"""Backends that each break one rule of the contract, and one that breaks none."""

from inference_engine.plugin import Backend, Format, Probe, hookimpl

#: Each fault, and the check that must catch it.
FAULTS = {
    "untested_format": "test_every_format_has_a_model",
    "heavy_probe": "test_declaring_and_probing_import_no_runtime",
    "imports_app_side": "test_the_runner_needs_nothing_of_the_apps_side",
    "renames": "test_the_signature_is_the_files",
    "drops_quantisation": "test_the_signature_is_the_files",
    "sorts_outputs": "test_results_are_right",
    "nchw": "test_results_are_right",
    "widens": "test_results_are_right",
    "wrong_instead_of_refusing": "test_results_are_right",
    "reuses_outputs": "test_the_caller_owns_the_outputs",
    "passes_input_through": "test_the_caller_owns_the_outputs",
    "scribbles": "test_inputs_are_left_as_they_were",
    "ignores_out": "test_out_is_filled_and_not_kept",
    "keeps_out": "test_out_is_filled_and_not_kept",
    "needs_writable": "test_odd_inputs_work",
    "first_row_only": "test_other_shapes_are_followed_or_refused",
    "never_resets": "test_only_a_stateful_model_remembers_until_reset",
    "forgets": "test_only_a_stateful_model_remembers_until_reset",
    "one_thread": "test_threads_may_share_a_session",
    "global_runtime": "test_closing_one_session_leaves_the_others",
    "double_free": "test_closing_a_runner_twice_is_harmless",
    "reads_path": "test_a_model_is_its_bytes_and_not_its_files",
    "dies_on_damage": "test_a_damaged_model_is_an_error_that_the_app_outlives",
    "runs_damage": "test_a_damaged_model_is_an_error_that_the_app_outlives",
    "chatters": "test_the_default_route_prints_nothing_on_stdout",
    "live_info": "test_mlapi_gives_the_same_in_a_worker",
}


def _heavy_probe(options):
    import ai_edge_litert

    return Probe(version=ai_edge_litert.__version__)


@hookimpl
def inference_engine_backends():
    return [
        Backend(
            name=name,
            runner=f"tests.testing.faulty_runners:{name}",
            formats=["tflite", *[Format(name="mystery")] * (name == "untested_format")],
            takes_irregular_graphs=True,
            probe=_heavy_probe if name == "heavy_probe" else None,
        )
        for name in ("sound", *FAULTS)
    ]
