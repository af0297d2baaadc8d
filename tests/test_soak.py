from run_files import PROJECT


def test_short_soak_ends_with_uninterrupted_weights(start_process, dataset):
    process = start_process(
        "--kills=4", "--only=template", "--root", dataset, program=[PROJECT / "benchmarks" / "soak.py"]
    )
    text = process.communicate(timeout=600)[0]
    assert process.returncode == 0, text
    assert "4 kills" in text, text
