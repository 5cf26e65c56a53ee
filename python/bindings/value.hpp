#pragma once

#include <memory>

#include "gil.hpp"
#include "tensorkeep/file.hpp"

namespace tensorkeep::python {

/// A graph, and whatever its storages need to stay alive.
struct Document {
  File file;
  Shared borrowed{};  ///< The Python objects that own its memory.
};

/// A node, as Python sees it. It keeps its document alive.
struct Value {
  std::shared_ptr<Document> document;
  Node* node;

  static Value root_of(Document document) {
    Node* root = document.file.graph.root();
    return {std::make_shared<Document>(std::move(document)), root};
  }
  /// The root of a graph that was made from this one.
  Value derive(Graph graph) const {
    return root_of({{.graph = std::move(graph)}, document->borrowed});
  }
  Value at(Node* other) const { return {document, other}; }
  Node& root() const { return *document->file.graph.root(); }
};

/// The Python value of None, a number, text or bytes; a null object for any other node.
nb::object scalar_to_python(const Node& node);

/// Throws FormatError unless an OrderedDict may have an attribute of this name. With one called
/// "items", whoever went through the dict would be calling something of the file's choice.
void check_ordered_dict_attribute(nb::handle name);

}  // namespace tensorkeep::python
