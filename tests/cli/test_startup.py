from run_files import PROJECT


def test_light_commands_do_not_import_torch(start_process):
    for argv in (["--help"], ["runs"], ["export", "--help"], ["doctor", "--help"]):
        process = start_process(*argv, program=["-X", "importtime", PROJECT / "main.py"])
        modules = {line.rpartition("|")[2].strip() for line in process.communicate()[0].splitlines()}
        assert "argparse" in modules
        assert "torch" not in modules
        assert process.returncode == 0
