"""What a Markdown report turns into once it is rendered."""

from html.parser import HTMLParser

import cmarkgfm


class Rendered(HTMLParser):
    """Markdown as GitHub's own parser renders it, with raw HTML let through.

    `prose` is the text outside code, which is where GitHub and GitLab then look for mentions and references.
    """

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.links, self.comments, self.prose, self.code, self.depth = set(), [], [], "", "", 0
        extensions, unsafe = ["table", "autolink", "strikethrough", "tasklist"], cmarkgfm.Options.CMARK_OPT_UNSAFE
        self.feed(cmarkgfm.markdown_to_html_with_extensions(markdown, unsafe, extensions))
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]
        self.depth += tag == "code"

    def handle_endtag(self, tag):
        self.depth -= tag == "code"

    def handle_comment(self, data):
        self.comments.append(data.strip())

    def handle_data(self, data):
        if self.depth:
            self.code += data
        else:
            self.prose += data
