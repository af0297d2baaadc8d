"""Running every check on a dataset, and writing report.json and report.html."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rehearse.core.console import print_info
from rehearse.core.files import write_json
from rehearse.core.html_report import Chart, make_chart, to_data_url, write_report
from rehearse.datamodules.lerobot.features import ACTION, STATE
from rehearse.datamodules.lerobot.inspection.camera_checks import check_cameras
from rehearse.datamodules.lerobot.inspection.findings import EpisodeFindings, Finding, find_faulty_episodes
from rehearse.datamodules.lerobot.inspection.vector_checks import check_vectors
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.datamodules.lerobot.recordings import Episode, Recordings
from rehearse.datamodules.lerobot.selection import format_episode_list
from rehearse.datamodules.lerobot.sources import open_recordings


def inspect_dataset(data: LeRobotData, output_directory: Path) -> None:
    faults: dict[int, str] = {}
    recordings = open_recordings(
        data.sources, data.selection, data.rename_map, replace(data.read_options, faults=faults)
    )
    episodes = {episode.index: episode for episode in recordings.episodes}
    findings: EpisodeFindings = {index: [] for index in sorted([*episodes, *faults])}
    camera_findings, samples = check_cameras(recordings)
    for partial_findings in (check_vectors(recordings), camera_findings):
        for index, entries in partial_findings.items():
            findings[index] += entries
    for index, message in faults.items():
        findings[index].append(Finding("unreadable", "error", message))

    exclusions = find_faulty_episodes(findings)
    indices_by_check = defaultdict(list)
    for index, entries in findings.items():
        for check in dict.fromkeys(entry.check for entry in entries):
            indices_by_check[check].append(index)
    summary = {check: format_episode_list(indices) for check, indices in indices_by_check.items()}
    advice = _make_advice(len(exclusions), len(findings))
    flag = f"--data.exclude_episodes {format_episode_list(exclusions)}" if 0 < len(exclusions) < len(findings) else ""

    def get_rank(index: int) -> tuple[int, int]:
        return -sum(entry.severity == "error" for entry in findings[index]), -len(findings[index])

    sections = [
        {
            "index": index,
            "seconds": len(episodes[index]) / recordings.fps if index in episodes else None,
            "findings": findings[index],
            "strips": {
                name: to_data_url(by_episode[index].strip, "image/jpeg")
                for name, by_episode in samples.items()
                if index in by_episode
            },
            "chart": _make_episode_chart(episodes[index], findings[index], recordings) if index in episodes else None,
        }
        for index in sorted(findings, key=get_rank)
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    records = [{"episode_index": i, "findings": [entry.to_dict() for entry in findings[i]]} for i in findings]
    write_json(output_directory / "report.json", {"episodes": records, "suggested_exclusions": exclusions})
    title = f"Dataset report: {', '.join(source.describe() for source in data.sources)}"
    template = Path(__file__).with_name("dataset_report.html")
    write_report(
        output_directory / "report.html",
        template,
        title=title,
        advice=advice,
        flag=flag,
        summary=summary,
        sections=sections,
    )

    for check, episode_list in summary.items():
        print_info(f"{check}: episodes {episode_list}")
    print_info(f"{advice} {flag}".strip())
    print_info(f"Report: {output_directory / 'report.html'}")


def _make_advice(faulty_count: int, episode_count: int) -> str:
    if not faulty_count:
        return f"None of the {episode_count} episodes needs to be left out."
    if faulty_count == episode_count:
        return "Every episode has an error. If one camera causes it, list the others with --data.camera_keys."
    return f"{faulty_count} of {episode_count} episodes have errors. To leave them out, add"


def _make_episode_chart(episode: Episode, findings: list[Finding], recordings: Recordings) -> Chart:
    """Plot the joint of the first finding that names one, or else the joint that moves most."""
    actions = episode.arrays[ACTION]
    feature, joint = next((entry.joint for entry in findings if entry.joint), (ACTION, int(actions.std(0).argmax())))
    series = {
        label: episode.arrays[name][:, joint]
        for label, name in (("action", ACTION), ("state", STATE))
        if name in episode.arrays and episode.arrays[name].shape == episode.arrays[feature].shape
    }
    caption = f"{recordings.features[feature]['names'][joint]}, frames 0 to {len(episode) - 1}"
    return make_chart(series, caption, [entry.frames for entry in findings if entry.frames])
