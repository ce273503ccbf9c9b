import pytest

from pretrain.corpora.pages import read_pages
from pretrain.corpora.rules import PageFilter, PageRules

WESTERN = "It won’t sail – the “urgent” repairs cost €18 at the café."


@pytest.mark.parametrize("place", ["header", "meta", "http-equiv"])
@pytest.mark.parametrize(
    ("label", "really", "text"),
    [
        ("iso-8859-1", "cp1252", WESTERN),
        ("Latin1", "cp1252", WESTERN),
        ("us-ascii", "cp1252", WESTERN),
        ("iso-8859-9", "cp1254", "Işık’ın “bileti” 18 € – çok değil."),
        ("tis-620", "cp874", "“วันนี้ฝนตก” … €"),
        ("gb2312", "gb18030", "朱镕基说：“明天下雨。”𠀀"),
        ("ks_c_5601-1987", "cp949", "똠방각하가 왔다."),
        ("x-sjis", "cp932", "①髙橋さんが来た。"),
        ("iso-2022-jp", "iso2022_jp", "明日は雨です。"),
        ("iso-8859-1", "utf-8", WESTERN),
        ("iso-8859-1", "utf-16", WESTERN),
        ("no-such-label", "utf-8", WESTERN),
    ],
)
def test_a_label_means_what_it_does_in_a_browser(tmp_path, place, label, really, text):
    meta = {"meta": f"<meta charset={label}>"}
    meta["http-equiv"] = f'<meta http-equiv="Content-Type" content="text/html; charset={label}">'
    page = f"<html><head>{meta.get(place, '')}</head><body><article><p>{text}</p></article></body></html>"
    charset = f'; charset="{label}"' if place == "header" else ""
    body = f"HTTP/1.1 200 OK\r\nContent-Type: text/html{charset}\r\n\r\n".encode() + page.encode(really)
    head = f"WARC/1.0\r\nWARC-Type: response\r\nContent-Type: application/http\r\nContent-Length: {len(body)}\r\n\r\n"
    (tmp_path / "a.warc").write_bytes(head.encode() + body + b"\r\n\r\n")
    (found,) = read_pages(str(tmp_path / "a.warc"), None)
    assert PageFilter(PageRules("any", 1, False, None, ()))(found).text == text
