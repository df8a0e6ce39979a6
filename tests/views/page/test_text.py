"""Users' text on the page stays text, and its passwords are masked."""

import htpy as h

from shardfleet.views.page.text import render_masked


def test_text_is_masked_and_escaped_while_links_keep_their_token():
    link = h.a(href="/?token=abc123&run=1")["<b>redis://me:hunter2@host</b>"]
    page = h.div[link, h.pre["GET /x?a=1&signature=hunter2 &amp; \0"]]
    assert render_masked(page) == (
        '<div><a href="/?token=abc123&amp;run=1">&lt;b&gt;redis://me:***@host&lt;/b&gt;</a>'
        "<pre>GET /x?a=1&amp;signature=*** &amp;amp; \\x00</pre></div>"
    )
