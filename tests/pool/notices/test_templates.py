"""A site's own templates."""

import pytest

from tests.pool.notices.site import words


@pytest.fixture
def write(site):
    site.configure(GPU_MONITOR_NOTIFY_TEMPLATES=site.folder)
    site.mark()
    return lambda text, name="idle.txt", encoding="utf-8": (site.folder / name).write_bytes(
        text.encode(encoding)
    )


def test_a_printed_template_can_be_edited_and_saved_on_windows(site, write):
    before = site.notify("--dry-run").out
    source = site.notify("--print-template", "idle.txt").out
    write(source.replace("wasted", "vergeudet ü").replace("\n", "\r\n"), encoding="utf-8-sig")
    assert site.notify("--dry-run").out == before.replace("wasted", "vergeudet ü") != before


def test_the_footer_can_be_replaced_alone_and_follows_the_sites_signature(site, write):
    site.configure(EMAIL_SIGNATURE="The GPU desk")
    assert site.notify("--dry-run").out.endswith("-- \nThe GPU desk\n\n")
    write("\nSee the wiki.\n", "footer.txt")
    assert words(site.mail()[0]).endswith("See the wiki.")


def test_a_template_that_prints_nothing_sends_nothing(site, write):
    write('{% if owner != "user1" %}\nSubject: Idle\n\nLook.\n{% endif %}\n')
    site.mark("2.0", "user2")
    assert [message["To"] for message in site.mail()] == ["user2@example.org"]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("Subject: a\n\n{% if %}", "idle.txt, line 3"),
        ("Subject: {{ jbos }}", "'jbos' is undefined"),
        ("Subject: {{ 1 / 0 }}", "division by zero"),
        ("Dear {{ owner }}", "first line must be 'Subject: ...'"),
    ],
)
def test_a_broken_template_is_named_and_the_owner_is_still_told(site, write, text, cause):
    write(text)
    result = site.notify()
    assert result.code == 1 and cause in result.err
    assert ["Job 1.0" in message["Subject"] for message in site.received()] == [True]
